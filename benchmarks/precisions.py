"""The table of the `precision` notebook, without Jupyter."""

from labkit import devices
from labkit.suites.vae.precisions import study

table = study(None, None, devices.resolve(None), None, quick=False)
print(table["device"][0], table["case"][0])
print(table[["variant", "ran_as", "median_s", "error", "psnr_db", "largest_error"]].to_string())
