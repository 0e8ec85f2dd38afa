"""Detection and measurement of specimens and pores."""
