"""Inspects the live objects, pools and devices of this process."""
