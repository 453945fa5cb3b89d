"""What a batch could share, from its tokens alone. Imports no torch."""
