from howfar.cli import main

main()
