"""The VAE engine. Use it through `labkit.Decoder`."""
