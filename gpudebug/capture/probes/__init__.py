"""One probe per source of evidence. `order` lists them, with those of the array libraries."""
