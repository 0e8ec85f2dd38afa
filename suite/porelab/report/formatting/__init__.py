"""Table construction, captions and rendering."""
