"""Targets that exist and go on changing: appends, templates, regions and new members."""
