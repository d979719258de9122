from treadle.cli import main

main(prog_name="treadle")
