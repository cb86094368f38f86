"""The code on the far side of the sandbox. The worker starts it as a program, and imports only `protocol`."""
