"""The terminal screens: the wizard and the dashboard. They hold no logic that plain commands lack."""
