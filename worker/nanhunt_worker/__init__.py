"""Job folders, the Celery task, and the confined child process that runs a job."""
