"""Other tools' files: recognises, reads and writes them."""
