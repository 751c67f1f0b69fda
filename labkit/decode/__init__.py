"""The VAE decode: lower, pack, plan, execute. Use it through `labkit.Decoder`."""
