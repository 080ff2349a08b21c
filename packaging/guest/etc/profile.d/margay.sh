# shellcheck shell=sh
# Makes Margay's CUDA libraries win over those that programs bundle, and provides nvidia-smi.
if [ -e /usr/lib/margay/libmargay-audit.so ]; then
	case :${LD_AUDIT-}: in
	*:/usr/lib/margay/libmargay-audit.so:*) ;;
	*) export LD_AUDIT="/usr/lib/margay/libmargay-audit.so${LD_AUDIT:+:$LD_AUDIT}" ;;
	esac
	case :$PATH: in
	*:/usr/lib/margay/bin:*) ;;
	*) PATH=/usr/lib/margay/bin:$PATH ;;
	esac
fi
