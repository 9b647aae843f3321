"""One tab of the widget each; `gpudebug.widgets.panel` lists them."""
