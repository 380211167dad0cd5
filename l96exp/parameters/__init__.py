"""Parameter groups. Each parameter is declared once; models declare theirs as fields."""
