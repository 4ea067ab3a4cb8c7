from pdloop.cli.app import main

main()
