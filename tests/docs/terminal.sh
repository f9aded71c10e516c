# What a page's commands run in. test_examples.py sets $PORT and $SERVER_IS_SHARED.
set -eo pipefail
export TIDEGATE_URL=http://127.0.0.1:$PORT

# A reader gives the server a terminal of its own, and stops it before starting the next.
serve_in_background() {
    if [ -n "$SERVER_IS_SHARED" ]; then return; fi
    if [ -n "$server" ]; then
        kill "$server"
        wait "$server" || true
    fi
    : >serve.out
    TIDEGATE_PORT=$PORT env tidegate "$@" >serve.out &
    server=$!
    until grep -q '^Serving' serve.out; do
        kill -0 "$server"
        sleep 0.05
    done
    cat serve.out
}

tidegate() {
    if [ "$1" = serve ]; then
        serve_in_background "$@"
    else
        TIDEGATE_PORT=$PORT env tidegate "$@"
    fi
}

# An HTTP error fails the page, unless the example is there to show the status.
curl() {
    case " $* " in
        *" -i "*) command curl --no-progress-meter "$@" ;;
        *) command curl --no-progress-meter --fail-with-body "$@" ;;
    esac
}

# The tests' own environment has all that the pages install.
source() { [ "$*" = .venv/bin/activate ]; }
pip() { [ "$1" = install ]; }
make() { [ "$*" = run ] && tidegate serve; }
