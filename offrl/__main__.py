from offrl.cli.app import main

main()
