"""RMM's allocation log: a CSV row per event, a file per device."""
