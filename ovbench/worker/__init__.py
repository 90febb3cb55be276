"""The isolated process that measures, and the supervisor that owns it."""
