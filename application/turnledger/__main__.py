from turnledger.cli import main

main()
