"""Live bytes over time, at any zoom: the data behind the widget, the picture and the page."""
