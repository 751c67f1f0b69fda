"""The suites and studies that measure a VAE, and the models that they run on."""
