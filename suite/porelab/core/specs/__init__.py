"""One frozen spec for each kind of run. A spec's fields are job-file keys, and enter the run id."""
