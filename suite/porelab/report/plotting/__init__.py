"""Figure style, and the plots that several studies share."""
