"""Plans that span sessions."""
