"""Every way in: the command line, the HTTP API, the form and the client."""
