from tailrace.cmd.main import main

main()
