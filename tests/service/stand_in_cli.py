"""The nanhunt command with the stand-in for its jobs, and without the form, so that it starts quickly."""

from pathlib import Path

from nanhunt_app import cli, web
from nanhunt_app.jobs import Jobs
from nanhunt_worker import launcher

launcher.PROGRAM = [str(Path(__file__).with_name("stand_in.py"))]
web.create_app = lambda settings: web.create_api(Jobs(settings))
cli.main()
