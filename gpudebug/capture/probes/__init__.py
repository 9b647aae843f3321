"""One probe per source of evidence; `gpudebug.capture.probe` lists them."""
