"""A conversion: find the recordings, plan, run the jobs, sum up."""
