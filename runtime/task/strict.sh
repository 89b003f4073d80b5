pinfold_failed() {
  case $1:$- in 0:*) ;; *e*) printf 'pinfold: this failed: %s\n' "$2" >&2 ;; esac
  return "$1"
}
pinfold_parses() {
  (eval "exit 0; { :
$1
}") 2>/dev/null
}
# Whether a line put after line $1 of the others would be read as code, and not as part of a string or a here-document.
pinfold_is_code() {
  pinfold_text= pinfold_left=$1
  shift
  for pinfold_other do
    pinfold_text="$pinfold_text$pinfold_other
"
    pinfold_left=$((pinfold_left - 1))
    [ $pinfold_left != 0 ] || pinfold_text="$pinfold_text)(
"
  done
  ! pinfold_parses "$pinfold_text"
}
pinfold_script= pinfold_command= pinfold_guard= pinfold_number=0
for pinfold_line do
  pinfold_number=$((pinfold_number + 1))
  pinfold_command="$pinfold_command$pinfold_line
"
  pinfold_check="pinfold_failed \$? \"\$pinfold_$pinfold_number\"; "
  eval "pinfold_$pinfold_number=\$pinfold_line"
  if (eval "exit 0; { :
$pinfold_command}") 2>/dev/null; then
    pinfold_script="$pinfold_script$pinfold_guard$pinfold_command" pinfold_guard=$pinfold_check
    # `test -e x && exit 1` has done its job when the test fails.
    case $pinfold_command in *"&&"*exit*) pinfold_guard= ;; esac
    pinfold_command=
  else
    case ${pinfold_line#"${pinfold_line%%[![:space:]]*}"} in
      *\\) ;;
      "! "*) if pinfold_parses "$pinfold_line" && pinfold_is_code $pinfold_number "$@"; then
        pinfold_command="$pinfold_command$pinfold_check
"
      fi ;;
    esac
  fi
done
set -e --
eval "$pinfold_script$pinfold_command"
