"""`mccr serve`: the routes, and what stands before them. Only this package needs the extra `serve`."""
