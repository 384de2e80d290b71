"""The two routes to a phone's adb daemon: directly, or through an adb server."""
