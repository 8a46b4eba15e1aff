"""Running a job. A recipe turns it into a graph of stages, and the scheduler runs those that are not yet stored."""
