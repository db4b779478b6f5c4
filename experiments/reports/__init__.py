"""What a sweep found: in the terminal, as one HTML file, and as CSV."""
