from prefixq.cli.main import main

main()
