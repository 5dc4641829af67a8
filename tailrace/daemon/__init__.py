"""`tailrace serve`: the job queue, its HTTP routes and its client."""
