from graft_launcher.cli import main

main()
