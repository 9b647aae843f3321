"""A module for each tab of the widget. `tabs.panel_kinds` lists them."""
