from epireel.cli import main

main()
