"""The classical pipeline that generates pore masks."""
