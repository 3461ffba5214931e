"""The work before and after the runner: converts uploads into a job, and the job's result into a file."""
