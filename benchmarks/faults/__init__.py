"""Kills, full disks, cut downloads and rival commands, at seeded moments."""
