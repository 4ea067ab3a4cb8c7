from pdloop.cli import main

main()
