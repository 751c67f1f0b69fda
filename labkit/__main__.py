from labkit.cli.app import main

main()
