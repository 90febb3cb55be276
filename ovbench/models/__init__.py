"""From what the user typed to a checked OpenVINO IR folder."""
