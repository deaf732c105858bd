from graft_server.cli import main

main()
