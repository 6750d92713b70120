"""What p2psync has to know about particular frameworks. None of them is imported here."""
