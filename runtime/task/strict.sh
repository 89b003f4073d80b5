pinfold_script= pinfold_command=
for pinfold_line do
  pinfold_command="$pinfold_command$pinfold_line
"
  if (eval "exit 0; { :
$pinfold_command}") 2>/dev/null; then
    pinfold_script="$pinfold_script(exit \$?); $pinfold_command" pinfold_command=
  fi
done
set -e --
eval "$pinfold_script$pinfold_command"
