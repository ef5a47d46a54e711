from pkjax._src.cli.main import run_program

raise SystemExit(run_program())
