"""Looking after the runs that an output folder has gathered: listing, comparing and cleaning. It needs no torch."""
