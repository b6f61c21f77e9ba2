"""What goes to disk: safe writes, versioned records, and the shared cache."""
