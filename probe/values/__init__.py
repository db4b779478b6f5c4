"""What a tensor holds on the virtual GPU, which computes nothing: known values, placeholders or real numbers."""
